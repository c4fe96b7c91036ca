"""Who the bot is."""
