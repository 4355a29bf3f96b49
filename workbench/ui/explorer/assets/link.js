// Requests to the notebook's kernel. Each has an answer, or an error that says why not.

class Link {
  constructor(model) {
    this.model = model;
    // Every view of a widget hears every answer, so each view's requests have their own prefix.
    this.prefix = Math.random().toString(36).slice(2);
    this.count = 0;
    this.waiting = new Map();
    this.channels = new Map();
    this.receive = (reply) => {
      this.waiting.get(reply.id)?.(reply);
      this.waiting.delete(reply.id);
    };
    model.on("msg:custom", this.receive);
  }

  /** Resolves to `{result}` or `{error}`. */
  ask(topic, given = {}) {
    const id = `${this.prefix}-${this.count++}`;
    return new Promise((resolve) => {
      this.waiting.set(id, resolve);
      this.model.send({ id, topic, arguments: given });
    });
  }

  /**
   * Ask, and call `answered` unless a newer request on this topic has come since. One is under way
   * at a time, so a dragged slider never builds up a queue in the kernel.
   */
  async latest(topic, given, answered) {
    const isBusy = this.channels.has(topic);
    this.channels.set(topic, { given: structuredClone(given), answered });
    while (!isBusy && this.channels.has(topic)) {
      const request = this.channels.get(topic);
      const reply = await this.ask(topic, request.given);
      if (this.channels.get(topic) === request) {
        this.channels.delete(topic);
        request.answered(reply);
        return;
      }
    }
  }

  close() {
    this.model.off("msg:custom", this.receive);
  }
}
