"""What the schedulers share whose jobs are shell scripts, and whose tools are commands."""
