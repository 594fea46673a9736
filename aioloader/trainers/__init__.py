"""What the trainers share. Nothing here imports one."""
