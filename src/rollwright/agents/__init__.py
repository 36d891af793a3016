"""The classes that users construct."""
