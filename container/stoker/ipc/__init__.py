"""How Stoker's processes talk: messages, shared state, and a child's end of both."""
