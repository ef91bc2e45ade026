"""ROS 1 and ROS 2 bags, including those of the RealSense SDK."""
