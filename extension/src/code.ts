/** Loop IR and schedules as highlighted text. Everything is put in as text, never as HTML. */

const WORDS = new Map<string, string>([
  ['parallel', 'parallel'],
  ['vectorized', 'vector'],
  ['unrolled', 'unrolled'],
  ['thread_binding', 'thread']
]);
for (const word of 'def for in if else with and or not lambda pass'.split(' ')) {
  WORDS.set(word, 'keyword');
}
for (const word of 'f16 f32 f64 i8 u8 i16 i32 i64 boolean'.split(' ')) {
  WORDS.set(word, 'type');
}

const TOKEN =
  /(?<comment>#.*|^\s*@[\w.]+)|(?<string>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|(?<number>\d+\.?\d*(?:e[-+]?\d+)?)|(?<call>\w+(?=\())|\w+|[^\w"'#]+|./g;

export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  className: string,
  ...children: (Node | string)[]
): HTMLElementTagNameMap[Tag] {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

export function button(label: string, action: () => void): HTMLButtonElement {
  const made = element('button', 'jp-LoopWorkbench-button', label);
  made.addEventListener('click', action);
  return made;
}

function tokens(line: string): (Node | string)[] {
  return Array.from(line.matchAll(TOKEN), match => {
    const group = Object.entries(match.groups ?? {}).find(([, text]) => text);
    const role = WORDS.get(match[0]) ?? group?.[0];
    return role ? element('span', `jp-LoopWorkbench-${role}`, match[0]) : match[0];
  });
}

/** Highlighted code, with a guide line down each level of the nest. */
export function code(text: string): HTMLElement {
  const lines = text
    .trimEnd()
    .split('\n')
    .map(line => {
      const depth = Math.floor((line.length - line.trimStart().length) / 4);
      const guides = Array.from({ length: depth }, () =>
        element('span', 'jp-LoopWorkbench-guide', '    ')
      );
      return element('span', '', ...guides, ...tokens(line.slice(4 * depth)), '\n');
    });
  return element('pre', 'jp-LoopWorkbench-code', ...lines);
}
