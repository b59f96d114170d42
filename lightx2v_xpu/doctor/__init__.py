"""What this machine has, and how each kernel and a whole video fare on it."""
