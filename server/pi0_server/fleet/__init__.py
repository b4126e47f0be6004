"""Which robots are here, and which an operator holds. Pure logic: the time is passed in."""
