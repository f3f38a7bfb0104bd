"""Process management: the supervisor, its role processes, and the service as a child process."""
