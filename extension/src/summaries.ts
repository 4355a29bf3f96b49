/**
 * Finds the explorers and searches of a notebook. Each describes itself as JSON in the attribute
 * `data-loop-workbench`, so this needs no kernel and no part of the widget manager.
 */

import { NotebookPanel } from '@jupyterlab/notebook';

export interface ISummary {
  kind: 'explorer' | 'search';
  title: string;
  status: string;
  /** The schedule, as Python. */
  script: string;
  node: HTMLElement;
  cellIndex: number;
}

function read(node: HTMLElement, cellIndex: number): ISummary[] {
  try {
    const given = JSON.parse(node.dataset.loopWorkbench ?? '');
    if (given.kind !== 'explorer' && given.kind !== 'search') {
      return [];
    }
    const [title, status, script] = [given.title, given.status, given.script].map(value =>
      String(value ?? '')
    );
    return [{ kind: given.kind, title, status, script, node, cellIndex }];
  } catch {
    return []; // Any output can carry the attribute; one that is not ours is passed over.
  }
}

export function summariesOf(panel: NotebookPanel | null): ISummary[] {
  if (!panel || panel.isDisposed) {
    return [];
  }
  // Cell by cell, since those out of sight may be detached from the page.
  return panel.content.widgets.flatMap((cell, index) =>
    Array.from(cell.node.querySelectorAll<HTMLElement>('[data-loop-workbench]')).flatMap(node =>
      read(node, index)
    )
  );
}

/** The schedule in the active cell, else the nearest above it, else the first. */
export function nearestSchedule(panel: NotebookPanel | null): ISummary | undefined {
  const all = summariesOf(panel).filter(summary => summary.script.trim());
  const above = all.filter(summary => summary.cellIndex <= (panel?.content.activeCellIndex ?? 0));
  return all.find(summary => summary.cellIndex === above.at(-1)?.cellIndex) ?? all[0];
}

/** Put the schedule in a new code cell under the one that shows it. */
export function insertAsCell(panel: NotebookPanel, summary: ISummary): void {
  const index = summary.cellIndex + 1;
  const source = summary.script.trimEnd();
  panel.model?.sharedModel.insertCell(index, { cell_type: 'code', source });
  panel.content.activeCellIndex = index;
  panel.content.deselectAll();
  void panel.content.scrollToItem(index).catch(() => undefined);
}
