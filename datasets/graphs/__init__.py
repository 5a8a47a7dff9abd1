"""Private: molecules as graphs, from OGB's records or from SMILES."""
