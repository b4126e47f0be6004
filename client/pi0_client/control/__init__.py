"""What the robot does on each tick. Pure logic: no threads, and the time is passed in."""
