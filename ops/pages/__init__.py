"""The status page and the replay report: self-contained HTML files with no external resources."""
