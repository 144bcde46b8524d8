"""The OpenAI-compatible server. app.py has the routes."""
