// What an extension's main.js sees, besides `files` and `console`. See extensions.md.

interface Session {
  /** The first task of the conversation, which follow-ups share. */
  id: string;
  task: string;
  root: string;
  agent: string;
}

type Maybe<T> = T | Promise<T>;

/** What main.js exports by default. Each part is optional. */
interface Extension {
  /** Needs `run_tools`. The manifest describes each. */
  tools?: Record<string, (input: any, session: Session) => unknown>;
  /** Needs `commands`. The manifest describes each. */
  commands?: Record<string, (args: string[]) => unknown>;
  /** Needs `prompt`. */
  prompt?(session: Session): Maybe<string>;
  /** Needs `compaction_handoff`. */
  handoff?(session: Session): Maybe<string>;
  /** Needs `settled`. */
  settled?(session: Session, turn: { input: unknown; result: unknown; error: { code: string; message: string } | null }): unknown;
  /** Needs `timers`. The session is the one in which the timer was set. */
  timer?(timer: { name: string; data: any }, session: Session | null): unknown;
  /** Only of a method. */
  activate?(session: Session): unknown;
  deactivate?(session: Session): unknown;
}

declare const rhizo: {
  /** Needs `state`. */
  state: {
    get(input: { key: string }): Promise<any>;
    set(input: { key: string; value: unknown }): Promise<null>;
    delete(input: { key: string }): Promise<null>;
    list(input?: { prefix?: string }): Promise<string[]>;
  };
  /** Needs `timers`. */
  timers: {
    set(input: { name: string; after_ms: number; data?: unknown }): Promise<null>;
    clear(input: { name: string }): Promise<null>;
  };
  /** Needs `attention`. */
  notify(input: { text: string }): Promise<null>;
  /** Needs `send`. `sent` is false if the session has ended. */
  send(input: { text: string }): Promise<{ sent: boolean }>;
  /** Needs `projection`. An empty text removes the status. */
  status(input: { text: string }): Promise<null>;
};
