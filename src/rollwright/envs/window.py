"""A window that shows frames, and knows which keys are down."""

import os
from collections.abc import Iterable

from rollwright.envs.values import Array
from rollwright.errors import SettingError, import_extra

_LEAST_SIDE = 640  # pixels, towards which a small frame is enlarged
_UNSEEN = ("dummy", "offscreen")


class Window:
    """Escape closes it too."""

    def __init__(self, keys: Iterable[str], purpose: str = "Playing") -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        self._pygame = pygame = import_extra("pygame", purpose, "video")
        try:
            pygame.display.init()
        except pygame.error as error:
            raise SettingError(f"{purpose} needs a screen: {error}.") from None
        if pygame.display.get_driver() in _UNSEEN and "SDL_VIDEODRIVER" not in os.environ:
            raise SettingError(f"{purpose} needs a screen, and there is none here.")
        self._names = {self._code_of(name): name for name in keys}
        self._clock, self._down = pygame.time.Clock(), set[str]()
        self.is_closed = False

    def _code_of(self, name: str) -> int:
        try:
            return int(self._pygame.key.key_code(name))
        except ValueError:
            raise SettingError(
                f"There is no key {name!r}. Use names such as a, 1, up and space."
            ) from None

    def show(self, picture: Array, title: str) -> None:
        display, zoom = self._pygame.display, max(_LEAST_SIDE // max(picture.shape[:2]), 1)
        size = zoom * picture.shape[1], zoom * picture.shape[0]
        if (screen := display.get_surface()) is None or screen.get_size() != size:
            screen = display.set_mode(size)
        surface = self._pygame.surfarray.make_surface(picture[..., :3].swapaxes(0, 1))
        screen.blit(self._pygame.transform.scale(surface, size), (0, 0))
        display.set_caption(title)
        display.flip()

    def read(self, fps: float) -> tuple[set[str], set[str]]:
        """After a frame's time: the keys that were struck in it, and those that are still down."""
        pygame, struck = self._pygame, set[str]()
        self._clock.tick(fps)
        for event in pygame.event.get():
            key = event.key if event.type in (pygame.KEYDOWN, pygame.KEYUP) else None
            self.is_closed |= event.type == pygame.QUIT or key == pygame.K_ESCAPE
            if key in self._names and event.type == pygame.KEYDOWN:
                struck.add(self._names[key])
                self._down.add(self._names[key])
            elif key in self._names:
                self._down.discard(self._names[key])
        return struck, set(self._down)

    def close(self) -> None:
        self._pygame.display.quit()
