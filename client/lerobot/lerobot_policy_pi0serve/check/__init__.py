"""`pi0-check`: is this server right for the robot that recorded this dataset?"""
