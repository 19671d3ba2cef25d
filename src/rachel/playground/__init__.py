"""A local web page that shows the library learning. All state and computation are on the server."""
