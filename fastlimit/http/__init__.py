"""What the HTTP adapters share. Importing it imports no framework."""

from fastlimit.http.client_ip import ClientIP
from fastlimit.http.hits import decision_of
from fastlimit.http.outbound.following import follow, follow_async

__all__ = ["ClientIP", "decision_of", "follow", "follow_async"]
