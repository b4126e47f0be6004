<?xml version="1.0"?>
<package format="3">
  <name>pi0_ros</name>
  <version>0.3.0</version>
  <description>Drives a ROS 2 robot from a pi0-serve server</description>
  <maintainer email="pi0-serve@example.invalid">pi0-serve</maintainer>
  <license>Apache-2.0</license>
  <exec_depend>rclpy</exec_depend>
  <exec_depend>sensor_msgs</exec_depend>
  <exec_depend>std_msgs</exec_depend>
  <exec_depend>std_srvs</exec_depend>
  <exec_depend>trajectory_msgs</exec_depend>
  <export>
    <build_type>ament_python</build_type>
  </export>
</package>
