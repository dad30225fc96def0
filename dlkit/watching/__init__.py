"""`watch`: recording the user's own loop, and replaying its steps."""
