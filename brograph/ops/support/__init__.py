"""What ops share. None of this is public."""
