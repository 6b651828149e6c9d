"""Proving who we are to one host with asyncssh: keys in the order that OpenSSH tries them, then a person's answers."""

import asyncio
import warnings
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, cast

from asyncrunner.backends.shell.transport.ssh.config import HostConfig
from asyncrunner.backends.shell.transport.ssh.questions import Question, Questions

with warnings.catch_warnings():
    # asyncssh names ciphers that cryptography is retiring, which is nothing that our users can mend.
    warnings.filterwarnings("ignore", module=r"asyncssh\.")
    import asyncssh

__all__ = ["Authentication", "asyncssh", "expired_certificate"]

TRIES = 3  # at a passphrase, a password or a code
_USER_CERTIFICATE = 1


class Authentication(asyncssh.SSHClient):
    def __init__(self, host: HostConfig, questions: Questions) -> None:
        self._host = host
        self._questions = questions
        self._loop = asyncio.get_running_loop()
        self._locked: list[str] = []  # keys whose public half is locked too, so that the host cannot be asked first
        self._banner = ""  # for the user, once there is a question or a wait
        self._has_offered_all_keys = False
        self._tries = 0
        self.has_begun = self.takes_passwords = False

    @property
    def needs_more_than_a_key(self) -> bool:
        return self.takes_passwords and not self._has_offered_all_keys

    @asynccontextmanager
    async def options(self) -> AsyncIterator[dict[str, Any]]:
        """For `asyncssh.connect`, which offers the agent's `agent_identities` and then the `client_keys`."""
        own, certificates = await asyncio.to_thread(self._load_keys)
        named = {key.public_data for path in self._host.paths("identityfile") if (key := _public_half(path))}
        path, in_agent = self._host.agent, list[asyncssh.SSHKeyPair]()
        async with AsyncExitStack() as stack:
            with suppress(OSError, ValueError, asyncssh.Error):
                if path:
                    in_agent += await (await stack.enter_async_context(asyncssh.connect_agent(path))).get_keys()
            first = [key for key in in_agent if key.key_public_data in named or _certifies(key, certificates)]
            others = [key for key in in_agent if key not in first and self._host.get("identitiesonly") != "yes"]
            if not first:
                first, others = others, []
            certified = [
                (key, each) for key in first for each in certificates if each.key.public_data == key.public_data
            ]
            # sshd hangs up after six offers, so none is made twice.
            offered = {key.public_data for key in [*first, *others]} | {each.public_data for _, each in certified}
            yield {
                "client_factory": lambda: self,
                "agent_path": path if first else None,
                "agent_identities": [key.public_data for key in first],
                "client_keys": [*certified, *others, *_without_repeats(own, offered)],
            }

    def _load_keys(self) -> tuple[list[asyncssh.SSHKeyPair], list[asyncssh.SSHCertificate]]:
        """Those that are missing or unreadable are passed over, as by ssh. Those with a passphrase come last."""
        paths, certificates = self._host.paths("identityfile"), list(_certificates(self._host).values())
        ready, locked = list[asyncssh.SSHKeyPair](), list[asyncssh.SSHKeyPair]()
        load: Any = asyncssh.load_keypairs  # whose annotations lack these forms

        def proofs_for(public: asyncssh.SSHKey) -> list[asyncssh.SSHCertificate | asyncssh.SSHKey]:
            return [each for each in certificates if each.key == public] or [public]

        for path in dict.fromkeys(paths):
            try:
                for key in asyncssh.read_private_key_list(path):
                    ready += load([(key, each) for each in proofs_for(key.convert_to_public())])
            except (OSError, ValueError) as error:
                if not str(error).startswith("Passphrase"):
                    continue
                if public := _public_half(path):  # so the passphrase is asked for only if the host takes the key
                    locked += load([(path, each) for each in proofs_for(public)], self._passphrase_in_a_thread)
                else:
                    self._locked.append(path)
        return [*ready, *locked], certificates

    def _passphrase_in_a_thread(self, path: str) -> str:
        return asyncio.run_coroutine_threadsafe(self._passphrase(path), self._loop).result()

    async def _passphrase(self, path: str) -> str:
        """Raises ValueError, on which the key is passed over. As with ssh, Enter alone does that."""
        for _ in range(TRIES):
            if not (passphrase := await self._ask(Question("secret", f"Enter passphrase for key '{path}': "))):
                break
            with suppress(asyncssh.KeyImportError, asyncssh.KeyEncryptionError):
                await asyncio.to_thread(asyncssh.read_private_key, path, passphrase)
                return passphrase
        raise ValueError(f"the passphrase of {path} was not given")

    async def show_banner(self) -> None:
        banner, self._banner = self._banner, ""
        await self._questions.show(banner)

    async def _ask(self, question: Question) -> str:
        await self.show_banner()
        return await self._questions.ask(self._host.settings.host, question)

    def _may_try_a_password(self) -> bool:
        """With nobody there it does not even begin, since that may ring the user's phone or count as a failure."""
        self.takes_passwords = True
        self._tries += 1
        return self._questions.is_attended and self._tries <= TRIES

    # What asyncssh calls

    def begin_auth(self, username: str) -> None:
        self.has_begun = True

    def auth_banner_received(self, msg: str, lang: str) -> None:
        self._banner += msg

    async def public_key_auth_requested(self) -> Any:
        while self._locked and self._questions.is_attended:
            with suppress(ValueError):
                path = self._locked.pop(0)
                return asyncssh.load_keypairs(path, await self._passphrase(path))
        self._has_offered_all_keys = True
        return None

    async def password_auth_requested(self) -> str | None:
        question = Question("secret", f"{self._host.user}@{self._host.settings.host}'s password: ")
        return await self._ask(question) if self._may_try_a_password() else None

    async def kbdint_auth_requested(self) -> str | None:
        await self._questions.expect_a_wait()
        return "" if self._may_try_a_password() else None

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str]:
        await self._ask(Question("notice", f"{name}\n{instructions}".strip()))
        whose = f"({self._host.user}@{self._host.settings.host})"
        return [await self._ask(Question("visible" if echo else "secret", f"{whose} {text}")) for text, echo in prompts]


def expired_certificate(host: HostConfig) -> str | None:
    """The path of one, if none of those for this host is still valid."""
    certificates, expired = _certificates(host), []
    for path, certificate in certificates.items():
        try:
            cast(Any, certificate).validate(_USER_CERTIFICATE, None)
        except ValueError as error:
            expired += [path] * ("expired" in str(error))
    return expired[0] if expired and len(expired) == len(certificates) else None


def _certificates(host: HostConfig) -> dict[str, asyncssh.SSHCertificate]:
    found = {}
    for path in host.certificates:
        with suppress(OSError, ValueError):
            found[path] = asyncssh.read_certificate(path)
    return found


def _without_repeats(keys: list[asyncssh.SSHKeyPair], seen: set[bytes]) -> Iterator[asyncssh.SSHKeyPair]:
    for key in keys:
        if key.public_data not in seen:
            seen.add(key.public_data)
            yield key


def _public_half(path: str) -> asyncssh.SSHKey | None:
    for each in (f"{path}.pub", path):
        with suppress(OSError, ValueError):
            return asyncssh.read_public_key(each)
    return None


def _certifies(key: asyncssh.SSHKeyPair, certificates: list[asyncssh.SSHCertificate]) -> bool:
    return any(key.public_data in (each.public_data, each.key.public_data) for each in certificates)
