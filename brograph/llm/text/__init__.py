"""Text: tokenizers, chat templates, tool calls and grammars."""
