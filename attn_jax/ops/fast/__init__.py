"""What only makes a function of `ops` faster. Each is tested against the plain one."""
