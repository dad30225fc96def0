"""`tune`: which settings to try, which to advise, and the code to paste."""
