/** Opens the tour, after copying the lessons beside the user's files if they are not there. */

import { JupyterFrontEnd } from '@jupyterlab/application';
import { PathExt } from '@jupyterlab/coreutils';

const TOUR = '01-tour.ipynb';
const FOLDER = 'workbench-lessons';

/** The lessons are files of the Python package, so a short-lived kernel does the copying. */
async function copyLessons(app: JupyterFrontEnd, directory: string): Promise<void> {
  const { kernelspecs, sessions } = app.serviceManager;
  await kernelspecs.ready;
  const name = kernelspecs.specs?.kernelspecs.python3 ? 'python3' : kernelspecs.specs?.default;
  const session = await sessions.startNew({
    path: PathExt.join(directory, `copy-lessons-${Date.now()}`),
    name: 'Copying the lessons',
    type: 'console',
    kernel: { name }
  });
  try {
    await session.kernel?.info;
    const reply = await session.kernel?.requestExecute({
      code: `from workbench.cli.lab import copy_lessons; copy_lessons("${FOLDER}")`,
      store_history: false
    }).done;
    if (reply?.content.status !== 'ok') {
      throw new Error(
        reply?.content.status === 'error' ? reply.content.evalue : 'The kernel did not answer.'
      );
    }
  } finally {
    await session.shutdown();
  }
}

export async function openLessons(app: JupyterFrontEnd, directory: string): Promise<void> {
  const listing = await app.serviceManager.contents.get(directory);
  let folder = directory;
  if (!listing.content.some((entry: { name: string }) => entry.name === TOUR)) {
    await copyLessons(app, directory);
    folder = PathExt.join(directory, FOLDER);
  }
  await app.commands.execute('filebrowser:go-to-path', { path: folder || '/' });
  await app.commands.execute('docmanager:open', { path: PathExt.join(folder, TOUR) });
}
