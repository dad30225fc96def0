"""Running a function in a supervised child process. Nothing here knows what it measures."""
