"""`conversation bench`: the engine beside its peers, through the handler's path."""
