"""The `robot` of the Python samples. It runs in the robot's environment, so it needs only numpy."""

import numpy as np

CAMERAS = ("cam_high", "cam_left_wrist", "cam_right_wrist")
JOINTS = tuple(f"joint{i}.pos" for i in range(14))


class Robot:
    def __init__(self):
        self.sent = []

    def is_running(self):
        return len(self.sent) < 30

    def frame(self, camera):
        return np.full((480, 640, 3), 90, np.uint8)

    def frames(self):
        return {camera: self.frame(camera) for camera in CAMERAS}

    def joints(self):
        return [0.25] * len(JOINTS)

    def send(self, action):
        self.sent.append(list(map(float, action)))

    def hold(self):
        pass

    # As LeRobot's robots have it. Its joints are in another order than the checkpoint's.
    action_features = dict.fromkeys(reversed(JOINTS), float)
    observation_features = action_features | dict.fromkeys(CAMERAS, (480, 640, 3))
    is_connected = property(is_running)

    def get_observation(self):
        return self.frames() | {name: i / 16 for i, name in enumerate(JOINTS)}

    def send_action(self, action):
        self.send(action[name] for name in JOINTS)


class Droid(Robot):
    def joints(self):
        return np.zeros(7)

    def gripper(self):
        return np.zeros(1)
