apiVersion: v2
name: pi0-serve
description: Serves π0, π0.5 and π0-FAST to a fleet of robots, with one pod for each GPU
version: 0.3.0
appVersion: "0.3.0"
kubeVersion: ">=1.27.0-0"
