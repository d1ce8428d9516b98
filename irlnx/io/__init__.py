"""Writing files, and reading back those that irlnx saved."""
