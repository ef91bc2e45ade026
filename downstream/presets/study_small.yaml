# The defaults of study.py, which finish within an hour on 2 CPU cores.
{}
