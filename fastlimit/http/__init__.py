"""What the HTTP adapters share. Importing it imports no framework."""

from fastlimit.http.client_ip import ClientIP
from fastlimit.http.hits import decision_of

__all__ = ["ClientIP", "decision_of"]
