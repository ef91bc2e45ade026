"""`python -m rgbd_ssl.cli`."""

from rgbd_ssl.cli import main

main()
