"""Readers of captures from LeRobot, iPhone apps, videos and array containers."""
