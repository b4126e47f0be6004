"""Which policies are served: the policies file, their loaded versions, and live updates."""
