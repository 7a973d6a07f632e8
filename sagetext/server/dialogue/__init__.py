"""From a conversation to a prompt, and from the model's text to a reply."""
