"""What only the REST framework throttle does."""

from functools import partial
from types import SimpleNamespace

from django.core.cache import cache
from django.core.handlers.wsgi import WSGIHandler
from django.test import override_settings
from django.views.decorators.cache import cache_page

from fastlimit.drf import throttle
from tests.helpers import run_python
from tests.http.sites import OTHER, call_wsgi, django_app, drf_view, limiter, statuses

# isort: split
# These read Django's settings, which `sites` configures.
from rest_framework import authentication, exceptions, settings, throttling
from rest_framework.response import Response


class ByQuery(authentication.BaseAuthentication):
    def authenticate(self, request):
        if (name := request.query_params.get("as")) == "nobody":
            raise exceptions.AuthenticationFailed
        return name and (SimpleNamespace(pk=None if name == "unsaved" else name, is_authenticated=True), None)


def page(request):
    return Response("yes")


def serve(*throttles, view=page, around=lambda view: view, **attributes):
    limited = drf_view(view, *throttles, authentication_classes=[ByQuery], **attributes)
    return partial(call_wsgi, django_app(WSGIHandler, around(limited)))


def test_the_key_is_the_authenticated_user_or_else_the_address():
    get = serve(throttle(limiter("1/hour")))
    assert statuses(get, 2, "/?as=nobody") == [403, 403]
    assert [get("/?as=ada").status_code, get("/?as=ada", peer=OTHER).status_code] == [200, 429]
    assert get(f"/?as={OTHER}").status_code == get(peer=OTHER).status_code == 200
    assert [get("/?as=unsaved").status_code, get().status_code] == [200, 429]


def test_the_refusal_is_rest_frameworks_own(clock):
    def handler(error, context):
        return Response({"wait": error.wait}, 429)

    hourly = throttle(limiter("1/hour", clock=clock))
    assert statuses(get := serve(hourly), 2) == [200, 429]
    assert "available in 3600 seconds" in get().json()["detail"]
    refused = serve(hourly, get_exception_handler=lambda view: handler)()
    assert (refused.json(), refused.headers["retry-after"]) == ({"wait": 3600}, "3600")


def test_one_response_of_data_may_serve_every_refusal():
    constant = Response({"error": "no"})
    get = serve(throttle(limiter("0/s"), on_refused=lambda request, decision: constant))
    assert [(get().status_code, get().json()) for _ in range(2)] == [(429, {"error": "no"})] * 2
    assert not constant.is_rendered


def test_a_refusal_charges_no_later_limit(clock):
    first, later = limiter("1/minute", clock=clock), limiter("5/hour", clock=clock)
    assert statuses(serve(throttle(first, key=""), throttle(later, key="")), 3) == [200, 429, 429]
    assert later.peek().remaining == 4


def test_the_longest_wait_of_all_throttles_is_sent(clock):
    class Never(throttling.BaseThrottle):
        def allow_request(self, request, view):
            return False

        def wait(self):
            return 500

    get = serve(throttle(limiter("1/minute", clock=clock)), Never)
    assert [get().headers["retry-after"] for _ in range(2)] == ["500", "500"]


def test_an_error_page_carries_the_fields():
    def missing(request):
        raise exceptions.NotFound

    response = serve(throttle(limiter("5/hour")), view=missing)()
    assert (response.status_code, response.headers["x-ratelimit-remaining"]) == (404, "4")


def test_a_cache_keeps_no_fields():
    cache.clear()
    get = serve(throttle(limiter("5/hour")), around=cache_page(60))
    assert ["x-ratelimit-remaining" in get().headers for _ in range(2)] == [True, False]


Listed = throttle(limiter("1/hour"))


def test_it_may_be_listed_in_the_settings():
    with override_settings(REST_FRAMEWORK={"DEFAULT_THROTTLE_CLASSES": [f"{__name__}.Listed"]}):
        listed = settings.api_settings.DEFAULT_THROTTLE_CLASSES
    assert statuses(serve(*listed), 2) == [200, 429]


def test_it_imports_before_django_has_settings():
    assert run_python("import fastlimit.drf; print(*fastlimit.drf.__all__)").split() == ["throttle"]
