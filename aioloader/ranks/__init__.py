"""What the ranks of a distributed run say to each other."""
