"""Private: text, from its sources to token shards and their windows."""
