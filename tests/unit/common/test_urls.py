import pytest

from stoker.common import has_login, shown_url


@pytest.mark.parametrize("login", ["me", "me:secret", "me:se/cret", "me:se?cret", "me:se@cret"])
def test_no_login_is_shown(login):
    url = f"https://{login}@a.example:8443/m.mar?signature=1"
    assert (shown_url(url), has_login(url)) == ("https://a.example:8443/m.mar", True)


@pytest.mark.parametrize(
    "url", ["https://a.example:8443/m@2.mar", "http://[::1]:80/a@b", "file:///a:b@c", "a:b@c.mar"]
)
def test_an_at_sign_elsewhere_is_no_login(url):
    assert (shown_url(f"{url}?to=https://a:b@c"), has_login(url)) == (url, False)
