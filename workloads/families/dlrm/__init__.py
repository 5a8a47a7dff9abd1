"""DLRM, which predicts a click from numbers and categories."""
