"""Callers that no client library stands in for: a host that a test speaks for, and the broker."""

import asyncio
import contextlib
import secrets
import time

import aiohttp
import msgspec

from test_rest import Rest
from tycoon.home import Home
from tycoon_cli.cluster import settings
from tycoon_core import signing, tickets, tokens
from tycoon_core.messages import link
from tycoon_core.messages.settlement import Voucher
from tycoon_core.routes import LINK_PATH, MSGPACK

OFFER = link.Offer("once", "http://127.0.0.1:1", "none", 2, 1 << 30, {})


class Impostor:
    def __init__(self, cluster, principal, key):
        self.rest, self.principal, self.key = Rest(cluster), principal, key
        self.name = principal.partition(":")[2]

    def token(self, audience):
        return tokens.issue(
            self.key, self.rest.addresses.cluster, self.principal, audience, time.time(), 3600
        )

    def call(self, service, line, body=None):
        body = None if body is None else msgspec.msgpack.encode(body)
        return self.rest(self.token(self.rest.audiences[service]), service, line, body, MSGPACK)

    @contextlib.contextmanager
    def linked(self):
        async def connect():
            http = aiohttp.ClientSession()
            headers = {"Authorization": f"Bearer {self.token(tokens.BROKER)}"}
            url = self.rest.addresses.urls[tokens.BROKER] + LINK_PATH
            return http, await http.ws_connect(url, headers=headers, protocols=[link.PROTOCOL])

        with asyncio.Runner() as loop:
            http, socket = loop.run(connect())
            try:
                yield Wire(loop, socket)
            finally:
                loop.run(http.close())


class Wire:
    def __init__(self, loop, socket):
        self._loop, self._socket, self._unread = loop, socket, []

    def send(self, *messages):
        self.send_frame(msgspec.msgpack.encode(messages))

    def send_frame(self, data):
        self._loop.run(self._socket.send_bytes(data))

    def next(self, kind):
        """The next message of this kind, or None once the broker has hung up."""
        while True:
            while self._unread:
                if isinstance(message := self._unread.pop(0), kind):
                    return message
            frame = self._loop.run(self._socket.receive(timeout=30))
            if frame.type is not aiohttp.WSMsgType.BINARY:
                return None
            self._unread = msgspec.msgpack.decode(frame.data, type=list[link.FromBroker])

    def funds(self, account):
        """The voucher that the broker gets for it, if any. By then all that was sent has been acted on."""
        self.send(link.FundsWanted(account, secrets.token_hex(16)))
        signed = self.next(link.Funds).voucher
        return signed and signing.peek(signed, Voucher)


def new_host(cluster, name):
    host = Impostor(cluster, tokens.host_principal(name), signing.Key.generate())
    secret = tickets.from_text(cluster.client().invite_host(name).token).secret.hex()
    redemption = {"public_key": host.key.public, "name": name}
    assert host.rest(secret, "bank", "POST /v1/redemptions", redemption, MSGPACK).status == 200
    return host


def the_broker(cluster):
    return Impostor(cluster, tokens.BROKER_PRINCIPAL, settings.require(Home(cluster.home)).key("broker"))
