import os

# Whoever runs the tests may have a daemon of their own.
os.environ.pop("FORKD_API_KEY", None)
os.environ["FORKD_SOCKET"] = "/nonexistent/forkd.sock"
