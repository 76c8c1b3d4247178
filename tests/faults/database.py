"""A simulated Redis that never loses a write it has acknowledged. Tycoon's own scripts run in a real Lua."""

import asyncio
import functools

import hiredis
from lupa.lua51 import LuaRuntime, lua_type
from redis.exceptions import ConnectionError as RedisConnectionError

_LUA = LuaRuntime(encoding=None)
_SETTINGS = {
    "appendonly": "yes",
    "appendfsync": "always",
    "no-appendfsync-on-rewrite": "no",
    "maxmemory-policy": "noeviction",
}


@functools.cache
def _compile(script):
    return _LUA.eval(b"function(call, KEYS, ARGV) local redis = {call = call}\n%s\nend" % script)


def _word(word):
    return word if isinstance(word, bytes) else str(word).encode()


def _to_lua(reply):
    if isinstance(reply, dict):
        reply = [word for pair in reply.items() for word in pair]
    if isinstance(reply, list):
        return _LUA.table_from([_to_lua(each) for each in reply])
    return False if reply is None else reply


def _from_lua(value):
    if lua_type(value) == "table":
        return [_from_lua(value[at + 1]) for at in range(len(value))]
    return None if value is False else int(value) if isinstance(value, float) else value


def _pairs(words):
    return zip(words[::2], words[1::2], strict=True)


class Data:
    """The commands that Tycoon uses, each under its own name."""

    def __init__(self):
        self.keys = {}

    def run(self, command, *words):
        name = _word(command).decode().lower()
        return getattr(self, "delete" if name == "del" else name)(*map(_word, words))

    def eval(self, script, keys, *words):
        keys, words = _LUA.table_from(words[: int(keys)]), _LUA.table_from(words[int(keys) :])
        return _from_lua(_compile(script)(lambda *call: _to_lua(self.run(*call)), keys, words))

    def get(self, key):
        return self.keys.get(key)

    def set(self, key, value, *options):
        if b"NX" in options and key in self.keys:
            return None
        self.keys[key] = value
        return b"OK"

    def setrange(self, key, offset, value):
        old, at = self.keys.get(key, b""), int(offset)
        self.keys[key] = old[:at].ljust(at, b"\0") + value + old[at + len(value) :]

    def delete(self, *keys):
        return sum(self.keys.pop(key, None) is not None for key in keys)

    def hset(self, key, *words):
        self.keys.setdefault(key, {}).update(_pairs(words))

    def hget(self, key, field):
        return self.keys.get(key, {}).get(field)

    def hmget(self, key, *fields):
        return [self.hget(key, field) for field in fields]

    def hgetall(self, key):
        return dict(self.keys.get(key, {}))

    def hvals(self, key):
        return list(self.hgetall(key).values())

    def hscan(self, key, *_):
        return 0, self.hgetall(key)

    def hdel(self, key, *fields):
        return sum(self.keys.get(key, {}).pop(field, None) is not None for field in fields)

    def hincrby(self, key, field, amount):
        self.hset(key, field, b"%d" % (int(self.hget(key, field) or 0) + int(amount)))

    def hincrbyfloat(self, key, field, amount):
        self.hset(key, field, _word(float(self.hget(key, field) or 0) + float(amount)))

    def sadd(self, key, member):
        self.hset(key, member, b"")

    def hkeys(self, key):
        return list(self.hgetall(key))

    def zadd(self, key, *words):
        self.keys.setdefault(key, {}).update((member, float(score)) for score, member in _pairs(words))

    def zrange(self, key, start, stop):
        ranked = sorted((score, member) for member, score in self.hgetall(key).items())
        return [member for _, member in ranked[int(start) : int(stop) + 1 or None]]

    def zrangebyscore(self, key, low, high, _, skip, count):
        found = [
            each for each in self.zrange(key, 0, -1) if float(low) <= self.hget(key, each) <= float(high)
        ]
        return found[int(skip) : int(skip) + int(count)]

    def hexists(self, key, field):
        return int(field in self.keys.get(key, ()))

    smembers, srem, zrem, zscore, unlink = hkeys, hdel, hdel, hget, delete

    def rpush(self, key, *values):
        self.keys.setdefault(key, []).extend(values)

    def llen(self, key):
        return len(self.keys.get(key, ()))

    def lindex(self, key, at):
        return next(iter(self.lrange(key, at, at)), None)

    def lrange(self, key, start, stop):
        return self.keys.get(key, [])[int(start) : int(stop) + 1 or None]


class Database:
    """`outages` holds None for each time that it is down, and each process that cannot reach it."""

    def __init__(self, world):
        self._world, self.loop = world, world.loop
        self.data, self.outages, self.inboxes = Data(), [], {}
        self.data.publish = self._publish
        self.data.numsub = lambda channel: [(channel, int(channel in self.inboxes))]

    def _publish(self, channel, message):
        if inbox := self.inboxes.get(channel):
            inbox.put({"data": message})
        return int(inbox is not None)

    def go_down(self, process=None):
        """Redis does not notice that a process has been cut off from it."""
        self.outages.append(process)
        for inbox in list(self.inboxes.values()):
            if process in (None, inbox.process):
                inbox.put(RedisConnectionError("Connection closed."))

    def _is_down(self, process):
        return None in self.outages or process in self.outages

    async def ask(self, *words):
        """The command is applied on its way, whatever has become of its sender by then."""
        loop, network, process = self.loop, self._world.network, self.loop.current
        answer = loop.create_future()

        def apply():
            outcome = RedisConnectionError("Connection reset.")
            if not (self._is_down(process) or network.befalls("Redis command dropped", 0.2)):
                reply = self.data.run(*words)
                outcome = outcome if network.befalls("Redis reply dropped", 0.2) else reply
            loop.later(self._delay_s(), process, lambda: answer.done() or answer.set_result(outcome))

        if process.may_act():
            loop.later(self._delay_s(), None, apply)
            process.may_act()  # To die here leaves a write on disk that nobody was told of.
        if isinstance(outcome := await answer, Exception):
            raise outcome
        return outcome

    def _delay_s(self):
        slow = self._world.network.befalls("Redis slow", 0.2)
        return self._world.random.random() * (0.5 if slow else 0.003)


class _Inbox:
    def __init__(self, database):
        self._database, self._messages, self._channel = database, asyncio.Queue(), None
        self.process = database.loop.current

    def put(self, message):
        self._database.loop.later(0.001, self.process, self._messages.put_nowait, message)

    async def __aenter__(self):
        self.process.on_death.append(self._leave)
        return self

    async def __aexit__(self, *_):
        if self.process not in self._database.outages:
            self._leave()

    def _leave(self):
        if self._database.inboxes.get(self._channel) is self:
            del self._database.inboxes[self._channel]

    async def subscribe(self, channel):
        await self._database.ask("GET", "")
        self._channel = channel.encode()
        self._database.inboxes[self._channel] = self
        self.put(None)

    async def get_message(self, *, timeout, ignore_subscribe_messages=False):
        timer = timeout and self._database.loop.call_later(timeout, self._messages.put_nowait, None)
        message = await self._messages.get()
        if timer:
            timer.cancel()
        if isinstance(message, Exception):
            raise message
        return message


class Client:
    """As much of redis-py's client, pool and connection as Tycoon uses."""

    is_connected = True

    def __init__(self, database):
        self._database, self.execute_command, self.connection_pool = database, database.ask, self

    def make_connection(self):
        return self

    def pubsub(self):
        return _Inbox(self._database)

    async def send_command(self, *words):
        self._words = words

    async def send_packed_command(self, packed):
        (reader := hiredis.Reader()).feed(packed)
        self._words = reader.gets()

    def read_response(self):
        return self.execute_command(*self._words)

    def pubsub_numsub(self, channel):
        return self.execute_command("NUMSUB", channel)

    def get(self, key):
        return self.execute_command("GET", key)

    def set(self, key, value, nx=False):
        return self.execute_command("SET", key, value, *["NX"] * nx)

    async def config_get(self, _):
        return _SETTINGS

    async def aclose(self, nowait=False):
        """There is nothing to let go of."""

    disconnect = aclose
