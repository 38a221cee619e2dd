"""What every command shares: options, exit codes, output and progress."""
