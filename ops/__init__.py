"""The command line, the process runtime, the HTTP API, HTML pages, the local broker and deployment files."""
