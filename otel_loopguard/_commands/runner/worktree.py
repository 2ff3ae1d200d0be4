"""A git worktree of the run's own. Nothing here touches the user's files, index or branches."""

import os
import secrets
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from ..._core.words import listed
from .arguments import as_argument
from .ignored_work import IgnoredWork
from .loop_file import LoopError, LoopFile
from .stamps import Stamps, stamps_of
from .terminal import warn

# A git hook that starts a run sets these, and they would point every command at the user's own tree.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
_IDENTITY = ("-c", "user.name=loopguard", "-c", "user.email=loopguard@localhost")
_GIT_SECONDS = 600
_SUBMODULE_MODE = "160000"


def without_repository(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name not in _REPOSITORY_VARIABLES}


class Worktree:
    def __init__(self, loop: LoopFile) -> None:
        try:
            self._top = Path(_git(loop.work_folder, "rev-parse", "--show-toplevel")).resolve()
            self.start = self._last = _git(self._top, "rev-parse", "--verify", "HEAD^{commit}")
        except LoopError as error:
            raise LoopError(
                f"a worktree needs {loop.work_folder} to be in a git repository with a commit. "
                f'Commit the project, or set isolation.mode = "none" ({error})'
            ) from None
        if self._has_uncommitted_work(loop):
            warn("the worktree starts from HEAD, so the agent will not see your uncommitted changes")
        self.branch = f"loopguard/{loop.slug}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        self._identity = () if _knows_user(self._top) else _IDENTITY
        self._root = Path(tempfile.mkdtemp(prefix="loopguard-")).resolve()
        try:
            _git(self._top, "branch", self.branch, self.start)
            _git(self._top, "worktree", "add", "--detach", str(self._root), self.start)
        except LoopError:
            shutil.rmtree(self._root, ignore_errors=True)
            raise
        self._git_dir = _git(self._root, "rev-parse", "--absolute-git-dir")
        self.folder = self._root / loop.work_folder.relative_to(self._top)
        if not self.folder.is_dir():
            warn(f"{loop.work_folder} is not committed, so the commands run at the top of the worktree")
            self.folder = self._root
        self.ignored_work = IgnoredWork(self._root, lambda: self._list("--others", "--ignored", "--exclude-standard"))
        self.reports: Callable[[], Collection[Path]] = tuple
        """Gives the test reports, which stay out of the commits."""
        self.kept_at: str | None = None
        """The worktree's folder, if `finish` did not remove it."""

    def stamps(self) -> Stamps:
        """Of the files that a commit would hold."""
        return stamps_of(self._root / name for name in self._list("--cached", "--others", "--exclude-standard"))

    def outside_commits(self) -> set[Path]:
        """The agent's work that a checkout of the branch would lack."""
        declared = self._root / ".gitmodules"
        submodules = declared.read_text(errors="replace") if declared.is_file() else ""
        repositories = {self._root / name for name in self._repositories() if f"path = {name}" not in submodules}
        return self.ignored_work.paths().difference(self.reports()) | repositories

    def commit(self, message: str, *, if_changed: bool = False) -> str:
        """Avoids `git commit`, which would run hooks, ask to sign, and move any branch that the agent is on."""
        self._stage()
        tree = self._git("write-tree")
        head, last_tree = self._git("rev-parse", "HEAD", f"{self._last}^{{tree}}").split()
        if if_changed and tree == last_tree:
            return self._last
        # The agent may have made commits of its own, or gone back to an earlier one. Keep both lines.
        parents = ["-p", head]
        if head != self._last and self._git("rev-list", "-1", self._last, f"^{head}"):
            parents += ["-p", self._last]
        self._last = self._git(*self._identity, "commit-tree", "--no-gpg-sign", *parents, "-m", message, tree)
        self._git("update-ref", "--no-deref", "HEAD", self._last)
        self._git("update-ref", f"refs/heads/{self.branch}", self._last)
        return self._last

    def finish(self, best: str) -> str | None:
        """Put the branch at `best`, and remove the worktree. Returns the branch that keeps later commits, if any."""
        self.kept_at = str(self._root)
        try:
            last = self.commit("Keep what was left after the last iteration", if_changed=True)
            later = None if last == best else f"{self.branch}-last"
            if later:
                _git(self._top, "branch", later, last)
            _git(self._top, "update-ref", f"refs/heads/{self.branch}", best)
        except LoopError as error:
            raise LoopError(f"{error}. The work is still in {self._root}") from None
        try:
            self._remove()
            self.kept_at = None
        except LoopError as error:
            warn(f"the worktree {self._root} was not removed: {error}")
        return later

    def _stage(self) -> None:
        # Either flag, which -v shows as S or in lower case, hides a file's changes from `git add`.
        flagged = [entry[2:] for entry in self._list("-v") if entry[0] == "S" or entry[0].islower()]
        if hidden := [name for name in flagged if os.path.lexists(self._root / name)]:
            for option in ("--no-assume-unchanged", "--no-skip-worktree"):
                self._git("update-index", option, "-z", "--stdin", names=hidden)
        self._git("add", "--all")
        reports = [Path(os.path.normpath(path)) for path in self.reports()]
        if names := [str(path.relative_to(self._root)) for path in reports if path.is_relative_to(self._root)]:
            from_stdin = ("--pathspec-from-file=-", "--pathspec-file-nul")
            self._git("--literal-pathspecs", "reset", "--quiet", *from_stdin, names=names)

    def _repositories(self) -> list[str]:
        links = (entry.partition("\t")[2] for entry in self._list("--stage") if entry.startswith(_SUBMODULE_MODE))
        return [name for name in links if os.path.lexists(self._root / name / ".git")]

    def _remove(self) -> None:
        if repositories := self._repositories():
            raise LoopError(f"{repositories[0]} is a repository of its own, so no commit of this run holds its files")
        if ignored := self.outside_commits():
            names = listed(sorted(str(path.relative_to(self._root)) for path in ignored), 5)
            raise LoopError(
                f"the agent wrote files that git ignores, so no commit holds them: {names}. "
                f"Take what you need, and then run `git worktree remove --force {shlex.quote(str(self._root))}`"
            )
        # Git alone would refuse if the agent has broken the worktree's link.
        shutil.rmtree(self._root, ignore_errors=True)
        _git(self._top, "worktree", "remove", "--force", str(self._root))

    def _has_uncommitted_work(self, loop: LoopFile) -> bool:
        # These are read and written where they are, and not in the worktree.
        ignore_file = loop.trace_file and Path(loop.trace_file).parent / ".gitignore"
        names = (loop.path.name, loop.ledger, loop.trace_file, ignore_file, loop.prompt_file, *loop.skills)
        own = [Path(os.path.normpath(loop.folder / name)) for name in names if name]
        excluded = [f":(exclude,literal){path}" for path in own if path.is_relative_to(self._top)]
        status = ("--no-optional-locks", "status", "--porcelain", "--untracked-files=all")
        return bool(_git(self._top, *status, "--", ".", *excluded))

    def _list(self, *options: str) -> list[str]:
        return self._git("ls-files", "-z", *options).split("\0")[:-1]

    def _git(self, *arguments: str, names: Collection[str] = ()) -> str:
        # Both folders are given, because without the worktree's .git file git would use a repository above it.
        folders = f"--git-dir={self._git_dir}", f"--work-tree={self._root}"
        # In a sparse checkout, git would refuse what the agent wrote outside it.
        return _git(self._root, *folders, "-c", "core.sparseCheckout=false", *arguments, names=names)


def _knows_user(folder: Path) -> bool:
    try:
        return all(_git(folder, "var", name) for name in ("GIT_AUTHOR_IDENT", "GIT_COMMITTER_IDENT"))
    except LoopError:
        return False


def _git(folder: Path, *arguments: str, names: Collection[str] = ()) -> str:
    """`names` go to standard input, since there may be too many for arguments."""
    try:
        done = subprocess.run(
            [as_argument(each) for each in ("git", "-C", str(folder), *arguments)],
            input=b"".join(os.fsencode(name) + b"\0" for name in names),
            capture_output=True,
            env=without_repository(os.environ),
            timeout=_GIT_SECONDS,
            start_new_session=True,  # so that Ctrl-C does not interrupt it
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LoopError(f"cannot run git: {error}") from None
    if done.returncode:
        raise LoopError(f"git: {' '.join(os.fsdecode(done.stderr).split())[:500]}")
    return os.fsdecode(done.stdout).rstrip("\n")
