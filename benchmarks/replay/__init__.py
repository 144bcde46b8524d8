"""What host_time.py runs in its worker processes. It must work with the code of older checkouts too."""
