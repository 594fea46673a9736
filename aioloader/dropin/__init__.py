"""`DataLoader`: torch's arguments and behaviour on our engine and our workers."""
