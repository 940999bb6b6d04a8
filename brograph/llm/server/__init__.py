"""A model behind OpenAI's protocol. It needs the extra `serve`."""
