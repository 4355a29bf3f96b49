/** The renderer for kernels, modules and schedules that are a cell's value. */

import { Clipboard } from '@jupyterlab/apputils';
import { IRenderMime } from '@jupyterlab/rendermime-interfaces';
import { Widget } from '@lumino/widgets';

import { button, code } from './code';

const MIME_TYPE = 'application/vnd.loop-workbench.ir+json';

class LoopRenderer extends Widget implements IRenderMime.IRenderer {
  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    const text = String((model.data[MIME_TYPE] as { text?: unknown } | null)?.text ?? '');
    this.addClass('jp-LoopWorkbench-ir');
    this.node.replaceChildren(
      code(text),
      button('Copy', () => Clipboard.copyToSystem(text))
    );
  }
}

const renderer: IRenderMime.IExtension = {
  id: 'loop-workbench:renderer',
  description: 'Shows loop IR.',
  // Ahead of text/html, whose rank is 50.
  rank: 40,
  dataType: 'json',
  rendererFactory: { safe: true, mimeTypes: [MIME_TYPE], createRenderer: () => new LoopRenderer() }
};

export default renderer;
