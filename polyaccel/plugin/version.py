"""The plugin API's version. It rises when the API grows; plugins for older ones keep working."""

API_VERSION = 1
