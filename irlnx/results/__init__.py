"""The result of any fit or posterior, what can be derived from it, and how it is shown."""
